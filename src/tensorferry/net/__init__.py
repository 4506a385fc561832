"""Addresses, tokens, TLS, framing and the event loop. It knows no tensor."""
