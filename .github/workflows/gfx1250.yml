name: gfx1250

# No pull_request trigger: a fork's code must not reach a self-hosted runner.
on:
  push:
    branches: [main]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  gpu:
    if: contains(vars.RUNNERS, 'gfx1250')
    uses: ./.github/workflows/gpu.yml
    with:
      arch: gfx1250
