modules:
  # The oldest Python on a supported host is RHEL 8's.
  python_requires: ">=3.6"
