"""The operator graph as plain records, and the descriptions that users pass in."""
