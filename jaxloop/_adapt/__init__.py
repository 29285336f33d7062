"""Looks at the user's parts: what they declare, what they override, and what they return."""
