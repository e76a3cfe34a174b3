name: CI

on:
  push:
    branches: [main]
  pull_request:
  # Once a week, the newest releases of the dependencies stand in for those in constraints.txt.
  schedule:
    - cron: "17 5 * * 1"

permissions:
  contents: read

jobs:
  test:
    name: ${{ github.event_name == 'schedule' && 'newest dependencies' || 'pinned dependencies' }}
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - uses: mamba-org/setup-micromamba@v2
      - name: Make room for PyTorch's CUDA builds
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet /opt/ghc
      # The tests start Slurm's daemons, which need root.
      - run: sudo env "PATH=$PATH" .ci/run ${{ github.event_name == 'schedule' && '--newest' || '' }}
