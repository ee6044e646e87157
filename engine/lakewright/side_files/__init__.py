"""The files that we keep beside Hudi's, of which Hudi's plans know nothing. Each kind is registered in `registry`."""
