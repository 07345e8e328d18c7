name: GPU

on:
  workflow_call:
    inputs:
      arch:
        required: true
        type: string

permissions:
  contents: read

jobs:
  checks:
    runs-on: [self-hosted, "${{ inputs.arch }}"]
    timeout-minutes: 180
    env:
      ARCH: ${{ inputs.arch }}
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - run: ./dev test -s "gpu($ARCH)" "fuzz($ARCH)" "timed_gate($ARCH)"
      - if: inputs.arch == 'sm90'
        run: ./dev test -s sanitize
