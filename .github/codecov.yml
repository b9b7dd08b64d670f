coverage:
  status:
    project:
      default:
        target: 90%
    patch:
      default:
        informational: true

comment:
  require_changes: true
