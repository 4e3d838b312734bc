"""Speed beside other engines, measured in one run."""
