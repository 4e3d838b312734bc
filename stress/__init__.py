"""Long runs that try graphdsl on bad files, faults and scale. Each is `python -m stress.<name>`."""
