"""What all backends share in running a case. Nothing here knows a framework."""
