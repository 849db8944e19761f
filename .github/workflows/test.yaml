name: test

on:
  push:
    branches: [main]
  pull_request:
  schedule:
    - cron: "17 3 * * *"
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.event_name }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    env:
      # The runner's own kernel has IPVS, so no emulator is needed.
      PORTWAY_LAB_KERNEL: host
    steps:
      - uses: actions/checkout@v4
        with:
          # The upgrade scenario builds the last release from the history.
          fetch-depth: 0
      - name: Install Rust
        run: |
          rustup toolchain install 1.95 --profile minimal --component clippy,rustfmt
          rustup default 1.95
      - name: Load the kernel modules
        run: |
          sudo apt-get update
          sudo apt-get install --yes "linux-modules-extra-$(uname -r)"
          sudo modprobe --all br_netfilter ip_vs sctp
      - name: Offer conda, which fetches the control plane
        run: echo "$CONDA/condabin" >>"$GITHUB_PATH"
      - uses: actions/cache@v4
        with:
          path: |
            ~/.cargo/registry
            target/debug
          key: ${{ runner.os }}-${{ hashFiles('Cargo.lock') }}
      - run: hack/test
        if: github.event_name == 'push' || github.event_name == 'pull_request'
      - run: hack/test --full
        if: github.event_name == 'schedule' || github.event_name == 'workflow_dispatch'
      - uses: actions/upload-artifact@v4
        if: failure()
        with:
          name: lab-logs
          path: |
            target/lab
            !target/lab/**/bin/*
