"""`record`: stores the steps of Gymnasium's environments in a memory."""
