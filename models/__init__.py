"""The sample networks, built with graphdsl's public interface and run from a checkout."""
