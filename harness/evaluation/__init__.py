"""The one loop that runs jobs: select, plan, resume, collect."""
