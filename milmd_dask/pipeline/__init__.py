"""End-to-end jobs: campaigns, the demo, and loading and describing stored results."""
