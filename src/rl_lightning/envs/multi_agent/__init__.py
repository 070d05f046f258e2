"""PettingZoo environments as a source, with other players in the seats that are not learning."""
