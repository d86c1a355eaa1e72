"""OpenPCDet's path to the points-in-boxes operator."""
