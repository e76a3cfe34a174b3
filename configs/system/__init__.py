"""What wamkit needs of the system around it: storage, the Hub, signals and processes."""
