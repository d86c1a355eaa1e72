"""`report.html`: what a detector got wrong, whichever benchmark scored it."""
