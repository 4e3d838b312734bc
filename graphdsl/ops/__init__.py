"""Expression and the operator library, one family a file."""
