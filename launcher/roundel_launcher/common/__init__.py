"""What the driver and the agents share: messages, hosts, settings and errors."""
