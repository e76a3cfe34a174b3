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
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - uses: actions/setup-python@v7
        with:
          python-version-file: .python-version
      - uses: mamba-org/setup-micromamba@v3
      - name: Make room for PyTorch's CUDA builds
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet /opt/ghc
      # The tests start Slurm's daemons, which need root.
      - run: sudo env "PATH=$PATH" .ci/run ${{ github.event_name == 'schedule' && '--newest' || '' }}
