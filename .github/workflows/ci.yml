name: CI

on: [push, pull_request]

jobs:
  test:
    runs-on: ubuntu-latest
    strategy:
      fail-fast: false
      matrix:
        include:
          - { python: "3.10", torch: "torch==2.11.0" }
          - { python: "3.11", torch: "torch==2.13.0" }
          - { python: "3.13", torch: "torch" }
    env:
      TORCH: ${{ matrix.torch }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - run: make test test-twin test-slow
      - run: make lint test-simulator test-ecosystem
        if: matrix.python == '3.11'
