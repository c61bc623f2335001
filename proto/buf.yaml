version: v2
modules:
  - path: instep_proto
lint:
  use:
    - STANDARD
breaking:
  use:
    - FILE
