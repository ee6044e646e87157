"""The user's hooks stop and restart outside writers. They run so that the restart outlives the window's process."""
