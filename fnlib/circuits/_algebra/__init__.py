"""Operations that create circuits from circuits."""
