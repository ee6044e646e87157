"""Hudi's bytes and names. No policy lives here."""
