"""Views of graphs and plans for people to read."""
