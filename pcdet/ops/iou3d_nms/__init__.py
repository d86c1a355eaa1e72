"""OpenPCDet's path to the overlap operators."""
