"""`pcdet init`: writes a config that suits a folder of scans and labels.

It works in three steps. `data_facts` finds out what the data is like, `suggestion` chooses a model for it, and
`config_text` writes both down as commented YAML.
"""
