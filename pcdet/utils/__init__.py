"""Helpers under OpenPCDet's names, for its scripts. Nothing in pcdet uses them."""
