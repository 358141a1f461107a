"""One module per operator: its typed wrapper and its fake."""
