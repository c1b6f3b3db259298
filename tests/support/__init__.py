"""What the tests share: made-up images, plugins with faults, real servers and a way to run commands."""
