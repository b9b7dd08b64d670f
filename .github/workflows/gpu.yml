name: gpu

# Started by hand only, since it runs the branch's code on your own machine.
on: workflow_dispatch

permissions:
  contents: read

jobs:
  test:
    runs-on: [self-hosted, linux]
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - run: make test-gpu
