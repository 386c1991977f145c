"""The operator, which turns a NemoCustomizer into a running service."""
