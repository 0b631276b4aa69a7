"""What servers and agents both need to be reached: addresses, listening, and relaying to the leader."""
