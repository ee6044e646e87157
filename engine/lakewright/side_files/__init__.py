"""We keep side files beside Hudi's, and Hudi's plans know nothing of them. `registry` lists every kind."""
