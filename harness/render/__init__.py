"""What reports are made of. It knows no command."""
