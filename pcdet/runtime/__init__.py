"""What training and inference share: the device, the ranks, faults and the record of incidents."""
