"""`pcdet init`: writes a config that suits a folder of scans and labels."""
