"""The vocabulary that every other package shares: values only, no behaviour with side effects."""
