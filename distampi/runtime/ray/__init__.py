"""The pool of Ray actors. Nothing outside this package imports Ray."""
