name: test
on: [push, pull_request]
permissions:
  contents: read
jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      # The `process` transport reads a sibling's memory, which Ubuntu forbids by default.
      - run: sudo sysctl kernel.yama.ptrace_scope=0
      # `make test-rdma` boots a Debian kernel, which Ubuntu does not have.
      # The cluster's tests need root, for network namespaces.
      - run: tools/install-verbs && sudo -E env "PATH=$PATH" make test
