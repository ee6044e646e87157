"""The user's hooks that stop and restart outside writers, run so that the restart outlives the window's process."""
