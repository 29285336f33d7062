"""Small helpers that any part may use. None of them starts a thread or talks to another process."""
