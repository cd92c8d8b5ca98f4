"""How the coordinator, the referee and the candidate start, talk and stop."""
