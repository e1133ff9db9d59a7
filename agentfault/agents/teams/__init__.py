"""Teams of agents."""
