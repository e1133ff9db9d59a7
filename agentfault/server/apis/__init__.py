"""A codec for each API that takes faults. Each module is an `exchange.Api`."""
