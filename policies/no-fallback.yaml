# Restart, but never change a flag or a variable. Remedies are shown as advice.
version: 1
extends: [default]

recovery:
  fallback: false
