"""Intercepts other libraries' calls to the driver, to route them to the pool or to retry them."""
