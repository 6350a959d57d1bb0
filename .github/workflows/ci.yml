name: CI

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  cpu:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    env:
      NTP_EXT_CUDA: "on" # so that a missing nvcc fails the job, and does not skip the kernels
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - name: Install nvcc
        run: |
          curl -fsSL -o "$RUNNER_TEMP/keyring.deb" https://developer.download.nvidia.com/compute/cuda/repos/ubuntu2404/x86_64/cuda-keyring_1.1-1_all.deb
          sudo dpkg -i "$RUNNER_TEMP/keyring.deb"
          sudo apt-get update
          sudo apt-get install -y --no-install-recommends cuda-nvcc-13-0 cuda-cudart-dev-13-0
          echo /usr/local/cuda-13.0/bin >>"$GITHUB_PATH"
      - name: Allow the user namespaces that the network tests make
        run: sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0
      - run: .ci/run

  gpu:
    # A fork's code must not run on a machine of ours.
    if: github.event_name != 'pull_request' || github.event.pull_request.head.repo.full_name == github.repository
    runs-on: [self-hosted, linux, gpu]
    timeout-minutes: 15
    strategy:
      fail-fast: false
      max-parallel: 1 # the benchmarks need the GPU to themselves
      matrix:
        part: [kernels, training, failures, optimizers, models, integrations, benchmarks]
    steps:
      - uses: actions/checkout@v4
      - run: .ci/gpu build/gpu-logs ${{ matrix.part }}
      - run: cat build/gpu-logs/report.md >>"$GITHUB_STEP_SUMMARY"
        if: always()
      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: gpu-${{ matrix.part }}
          path: build/gpu-logs
