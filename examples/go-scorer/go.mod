module go-scorer

go 1.18
