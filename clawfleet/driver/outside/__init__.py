"""Outside agents: other programs that act over MCP, and whose model requests pass through the driver."""
