ignored:
  - DL3008 # Debian and Ubuntu drop old versions, so a pinned one stops installing.
  - DL3059 # The stand-in's layers are split on purpose.
