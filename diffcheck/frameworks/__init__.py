"""How to run a case on each backend. A framework is imported only when it is used."""
